"""How each kind of node gives per-sample gradients. Importing a module registers its rules."""

from camber.capture.rules import broadcast, convolution, linear, lookup
from camber.capture.rules.base import Use, rule_for
from camber.capture.rules.custom import register_rule

__all__ = ["Use", "broadcast", "convolution", "linear", "lookup", "register_rule", "rule_for"]
