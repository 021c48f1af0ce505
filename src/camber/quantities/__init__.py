"""Per-sample statistics, diagonals and Kronecker factors from shared backward passes."""
