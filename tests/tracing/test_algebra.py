import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prunus.tracing.algebra.axes import Axis, Reason, concat, cut, frozen, product, split, unify
from prunus.tracing.algebra.layout import Atoms, positions, width
from prunus.tracing.algebra.polynomial import WHOLE, Condition, Polynomial, settle

WHY = Reason("mismatch")
x, y, z = map(Polynomial.variable, range(3))
number = Polynomial.constant


def units(axis, atoms):
    layout = atoms.layout(axis)
    return {atom: positions(layout, [atom]).sort().values.tolist() for atom in atoms.of([axis])}


def test_a_split_atom_is_outer_times_inner():
    axis = Axis(6)
    split(axis, 3, WHY)
    assert list(units(axis, Atoms()).values()) == [[[0, 1, 2], [3, 4, 5]], [[0, 3], [1, 4], [2, 5]]]


def test_rows_that_straddle_a_concatenation_keep_the_common_factor():
    a, b = Axis(32), Axis(16)
    outer, _ = split(concat([a, b]), 12, WHY)
    atoms = Atoms()
    assert frozen(outer)
    assert [atoms.sizes[atom] for atom in atoms.of([a, b])] == [4]


def test_a_mismatch_inside_leaves_the_outer_factor_free():
    heads = Axis(5)
    unify(product([heads, Axis(2), Axis(3)]), product([Axis(5), Axis(3), Axis(2)]), WHY)
    assert not frozen(heads)


def test_an_axis_unified_with_its_own_rotation_ends():
    axis = Axis(5000)
    first, rest = cut(axis, [2, 4998], WHY)
    unify(axis, concat([rest, first]), WHY)
    assert frozen(axis)


@st.composite
def axes(draw, size):
    divisors = [n for n in range(2, size) if size % n == 0]
    form = draw(st.sampled_from(["atom", "atom", "frozen", "product", "concat"]))
    if form == "product" and divisors:
        inner = draw(st.sampled_from(divisors))
        return product([draw(axes(size // inner)), draw(axes(inner))])
    if form == "concat" and divisors:
        step = draw(st.sampled_from(divisors))
        first = step * draw(st.integers(1, size // step - 1))
        return concat([draw(axes(first)), draw(axes(size - first))])
    return Axis(size, WHY if form == "frozen" else None)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.data(), st.sampled_from([12, 36, 48, 60]))
def test_the_parts_of_unified_axes_agree_position_by_position(data, size):
    pieces = [data.draw(axes(n)) for n in (size // 2, size // 2, size // 3, 3)]
    unify(concat(pieces[:2]), product(pieces[2:]), WHY)
    atoms = Atoms()
    joined, multiplied = concat(pieces[:2]), product(pieces[2:])
    assert units(joined, atoms) == units(multiplied, atoms)
    grids = [box.grid().flatten() for box in atoms.layout(joined)]
    assert torch.cat(grids).sort().values.tolist() == list(range(size))
    assert width(atoms.layout(joined))(atoms.sizes) == math.prod(p.size for p in pieces[2:])


def test_a_literal_holds_every_factor_and_what_is_tied_to_them():
    conditions = [Condition(z - x, "=="), Condition(x * y - number(12), "==")]
    still_open, held = settle(conditions, {0: 3, 1: 4, 2: 3}, [])
    assert not still_open
    assert {variable: cause for variable, (_, cause) in held.items()} == {0: None, 1: None, 2: 0}


def test_a_tie_stays_open_until_one_side_is_fixed():
    tie = Condition(x * y - z, "==")
    assert settle([tie], {0: 2, 1: 4, 2: 8}, [1]) == ([Condition(number(4) * x - z, "==")], {})
    assert list(settle([tie], {0: 2, 1: 4, 2: 8}, [2])[1]) == [0, 1]


def test_division_by_a_sum_is_checked_exactly():
    whole = Condition(z * x.inverse(), WHOLE).without_fractions()
    whole = whole.map(lambda f: f.substitute(lambda v, _: x + y if v == 0 else z))
    assert [whole.holds({0: 1, 1: 2, 2: n}) for n in (6, 7)] == [True, False]
