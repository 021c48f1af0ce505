"""Per-sample gradients in factored form: where parameters are used, and the cotangents there."""
