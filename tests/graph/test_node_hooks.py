"""Hooks on a `grad_fn` act as they do in autograd."""

import pytest
from torch import nn

import camber
from tests.reference import Net, Problem, assert_near, classification, flat, mlp


def halve_weights(inputs, outputs):
    return *inputs[:2], None if inputs[2] is None else inputs[2] / 2


ALTERING = {
    "before": lambda node: node.register_prehook(lambda outputs: (outputs[0] / 2,)),
    "after": lambda node: node.register_hook(halve_weights),
    "on a view of the weight": lambda node: node.next_functions[2][0].register_hook(
        lambda inputs, outputs: (-inputs[0],)
    ),
}


def problem_with(add_hook):
    def run(self, x):
        hidden = self.body[0](x)
        if self.is_hooked and self.body[0].weight.requires_grad:
            add_hook(hidden.grad_fn)
        return self.body[1:](hidden)

    model = Net(run, body=mlp(), is_hooked=True)
    return Problem(model, nn.CrossEntropyLoss(), classification())


@pytest.mark.parametrize("name", ALTERING)
def test_a_hook_that_changes_gradients_counts(name):
    problem = problem_with(ALTERING[name])
    objective = problem.objective(4, 3)
    problem.model.is_hooked = False
    camber.collect(objective, camber.Variance())  # the same wiring, with rules
    problem.model.is_hooked = True
    samples, diagonal = camber.collect(objective, camber.SampleGradients(), camber.DiagGGN())
    assert_near(flat(samples, 1), problem.sample_gradients)
    assert_near(flat(diagonal), problem.ggn.diagonal())
    assert "hook" in str(camber.explain(objective))


def test_a_hook_that_only_watches_leaves_the_rule():
    problem = problem_with(lambda node: node.register_hook(lambda inputs, outputs: None))
    assert camber.collect(problem.objective(), camber.KFAC()).parts[0].kind == "kronecker"
