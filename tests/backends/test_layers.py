"""Which layers are equal."""

import pytest

from plait.backends.layers import hoisted_spans
from plait.ops.graph import nodes
from plait.ops.passes import lower
from tests.templates import model_of


def structures(name, **settings):
    graph = lower(model_of(name, layers=3, **settings).graph(training=True))
    spans = hoisted_spans(nodes(graph.body), graph.results, graph.layers)
    return [span.structure for span in spans if span.layer]


@pytest.mark.parametrize("name", ["gpt", "llama", "bert"])
def test_a_templates_layers_are_equal_until_a_setting_differs(name):
    first, second, third = structures(name, dropout=0.1)
    assert first == second == third
    assert first not in structures(name, dropout=0.1, hidden=8)
