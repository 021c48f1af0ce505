"""Model, loss and data: batches, weights, loss Hessians, isolation, the sum over ranks."""
