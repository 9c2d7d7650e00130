"""Looks for common mistakes in a source's first records, to warn of them in the data summary."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence

from tpuframe.data.config import DataConfig, Source
from tpuframe.data.corpus.prepared import is_prepared
from tpuframe.data.features import are_documents
from tpuframe.data.pairs import fields_of
from tpuframe.data.records.files import DataFile
from tpuframe.data.records.reader import find_parts, read_fields
from tpuframe.data.records.record import BadRecords, Record
from tpuframe.data.templates import names_in_records
from tpuframe.data.tokenizers import Tokenizer, lost_characters

_CHARACTERS = 1 << 18
_NAMED_CHARACTERS = 8
_LONGEST_WRAPPED_LINE = 100


def check_texts(
    source: Source, tokenizer: Tokenizer, config: DataConfig
) -> Iterator[tuple[str, str]]:
    """Yields a label and a message for each problem that is found."""
    if field := re.search(r"\{[\w.]+\}", source.prefix):
        remedy = "to put a field into the input, use data.input_template"
        yield "hint", f"data.prefix is taken as it is, {field[0]} too; {remedy}"
    if is_prepared(source.paths[0]):
        return
    records, is_all = _first_records(source, config)
    among = f"{'' if is_all else 'the first '}{len(records):,} records"
    templates = {x: source.templates[x] for x, role in source.converter.fields if role != "record"}
    rows = [[template.render(record) for template in templates.values()] for record in records]

    if lost := lost_characters(tokenizer, [text[:_CHARACTERS] for row in rows for text in row]):
        common = lost.most_common(_NAMED_CHARACTERS)
        counts = ", ".join(f"{character!r} {count:,}" for character, count in common)
        tokens = [*config.added_tokens, *(x.replace(" ", "  ") for x, _ in common)]
        listed = shlex.quote(json.dumps(list(dict.fromkeys(tokens)), ensure_ascii=False))
        remedy = f"to keep them, set data.added_tokens={listed}"
        yield (
            "lost",
            f"{lost.total():,} characters of {among} to the tokenizer ({counts}); {remedy}",
        )
    ends = tokenizer.eos_token
    if ends and (typed := sum(any(x.rstrip().endswith(ends) for x in row) for row in rows)):
        remedy = "remove it, since EOS is added for you"
        yield "typed EOS", f"{typed:,} of {among} end in {ends}, which is read as text; {remedy}"
    roles = dict(source.converter.fields)
    for name, template in templates.items():
        for optional in sorted(set(template.fields) - set(template.required)):
            if not any(x in record for x in names_in_records(optional) for record in records):
                yield "hint", f"none of {among} has {{{optional}}}; check its spelling"
        several = sum(len(template.render_each(record)) > 1 for record in records)
        if several and roles[name] != "texts":
            found = f"{several:,} of {among} list several {name}s"
            yield "references", f"{found}; the first is trained on"
    has_line_documents = are_documents(source.converter.fields) and config.documents == "line"
    if has_line_documents and _look_wrapped([row[0] for row in rows]):
        first = find_parts(source.paths, config, source.split)[0]
        if isinstance(first, DataFile) and first.format == "text":
            remedy = "set data.documents to paragraph or file"
            yield "hint", f"each line is a document, but the lines look hard-wrapped; {remedy}"


def _first_records(source: Source, config: DataConfig) -> tuple[list[Record], bool]:
    bad, records, size = BadRecords(skip=True, quiet=True), list[Record](), 0
    wanted = fields_of(source.converter.fields, source.templates, source.unnest)
    for record in read_fields(source.paths, wanted, config, bad, source.split):
        if size > _CHARACTERS:
            return records, False
        records.append(record)
        size += 1 + sum(map(len, record.values()))
    return records, True


def _look_wrapped(lines: Sequence[str]) -> bool:
    """Most lines stop near one margin, in the middle of a sentence."""
    if len(lines) < 10:
        return False
    margin = sorted(map(len, lines))[len(lines) * 9 // 10]
    broken = sum(len(x) > 0.8 * margin and x.rstrip()[-1:] not in '.!?"”。' for x in lines)
    return 30 < margin <= _LONGEST_WRAPPED_LINE and broken > len(lines) / 2
