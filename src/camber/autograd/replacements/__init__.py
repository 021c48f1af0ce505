"""What runs in place of PyTorch's functions, to make derivatives right, cheaper or smaller."""
