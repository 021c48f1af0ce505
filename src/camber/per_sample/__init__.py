"""Per-sample gradients in factored form, which take far fewer than N × P numbers."""
