"""How each kind of node gives per-sample gradients. Importing a module registers its rules."""

from camber.graph.rules import broadcast, convolution, linear, lookup
from camber.graph.rules.base import RULES, Use
from camber.graph.rules.custom import register_rule

__all__ = ["RULES", "Use", "broadcast", "convolution", "linear", "lookup", "register_rule"]
