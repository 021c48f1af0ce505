"""Reads an autograd graph: where each parameter enters, and which rows belong to which sample."""
