import torch
from hypothesis import given
from hypothesis import strategies as st
from zoo.faults import leaf

from gradwright.case.survey import surveyed
from gradwright.variations import layouts, sizes, values


@given(st.lists(st.integers(1, 5), max_size=5))
def test_every_layout_holds_the_values_in_enough_memory(shape):
    for layout in layouts.layouts(shape).values():
        wanted = torch.randn([1 if stride == 0 else size for size, stride in zip(shape, layout.strides)]).expand(shape)
        tensor = layout.place(wanted)
        assert torch.equal(tensor, wanted)
        assert (tensor.stride(), tensor.storage_offset()) == (layout.strides, layout.offset)
        assert tensor.untyped_storage().nbytes() >= (layout.offset + wanted.numel()) * 4


@given(st.integers(2, 300), st.integers(2, 40))
def test_no_variation_takes_an_index_out_of_range(rows, count):
    example = (leaf(rows, 3), torch.randint(-rows, rows, (count,)))
    with surveyed(lambda table, index: table[index], example, {}) as case:
        resized = [way for ways in (*sizes.size_variations(case), *sizes.empty_variations(case)) for way in ways]
        for variation in (sizes.shrunk(case), *resized, *values.index_variations(case)):
            table, index = (operand.value for operand in variation.operands)
            assert all(-len(table) <= i < len(table) for i in index.tolist())


def test_sizes_stay_above_an_index_that_the_function_holds():
    def unchecked(x):
        return torch.nn.functional.multi_margin_loss(x, torch.tensor([4]).expand(len(x)))

    with surveyed(unchecked, (leaf(3, 9),), {}) as case:
        shapes = {way.operands[0].value.shape for ways in sizes.size_variations(case) for way in ways}
    assert min(columns for _, columns in shapes) > 4
    assert (1, 9) in shapes


def test_probabilities_still_sum_to_one():
    with surveyed(torch.mul, (leaf(4, 6), torch.rand(4, 6).softmax(1)), {}) as case:
        for way in (way for ways in sizes.size_variations(case) for way in ways):
            torch.testing.assert_close(way.operands[1].value.sum(1), torch.ones(len(way.operands[1].value)))
