"""What `camber influence` finds, and its page."""
