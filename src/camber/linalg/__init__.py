"""Operators and algorithms on the array API. They know no network and no framework."""
