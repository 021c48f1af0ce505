"""The curvature report: its measurements, and their forms as text, JSON and a page."""
