"""Block-diagonal matrices of Kronecker products, as KFAC and its relatives give them."""

from camber.linalg.kronecker.operator import KroneckerInverse, KroneckerOperator

__all__ = ["KroneckerInverse", "KroneckerOperator"]
