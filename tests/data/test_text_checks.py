"""The summary points out what would otherwise be learnt wrongly, and silently."""

import textwrap

from tests.data.support import open_batches, write_lines, write_pairs

PROSE = "The river runs past the mill, and the miller counts his sacks until the evening. " * 20


def summary_of_pairs(tmp_path, pairs, **settings):
    path = write_pairs(tmp_path / "a.jsonl", pairs)
    return open_batches(train=path, objective="seq2seq", input_length=64, **settings).summary()


def test_what_the_tokenizer_loses_is_counted(tmp_path, subwords):
    summary = summary_of_pairs(tmp_path, [("list two", "one\ntwo\n€")], tokenizer=subwords)
    assert "3 characters of 1 records" in summary
    assert """data.added_tokens='["\\n", "€"]'""" in summary
    assert "lost" not in summary_of_pairs(tmp_path, [("list two", "one\ntwo\n€")]).split()


def test_a_typed_eos_is_counted(tmp_path):
    summary = summary_of_pairs(tmp_path, [("a </s>", "b </s> "), ("c", "d</s>"), ("</s> e", "f")])
    assert "2 of 3 records end in </s>" in summary


def test_a_field_in_the_prefix_points_to_templates(tmp_path):
    assert "data.input_template" in summary_of_pairs(tmp_path, [("a", "b")], prefix="q: {question}")


def test_several_targets_are_noted(tmp_path):
    assert "1 of 2 records list several" in summary_of_pairs(
        tmp_path, [("a", ["b", "c"]), ("d", "e")]
    )


def test_hard_wrapped_lines_point_to_documents(tmp_path):
    wrapped = write_lines(tmp_path / "a.txt", textwrap.wrap(PROSE, 72))
    sentences = write_lines(tmp_path / "b.txt", [PROSE[:80]] * 20)
    assert "data.documents" in open_batches(train=wrapped).summary()
    assert "data.documents" not in open_batches(train=wrapped, documents="paragraph").summary()
    assert "data.documents" not in open_batches(train=sentences).summary()
