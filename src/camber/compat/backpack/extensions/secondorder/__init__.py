"""The place where BackPACK keeps `HBP` and its options."""
