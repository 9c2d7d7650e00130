"""The README.md of an export: its input format, and code that gives the same answers elsewhere."""

import dataclasses
import json
import shlex
from typing import NamedTuple

from tpuframe.data import Tokenizer
from tpuframe.data.templates import OPTIONAL
from tpuframe.generation.decoding import GenerationConfig
from tpuframe.pretrained.input_format import FORMAT_FILE, FORMAT_KEYS, InputFormat

CARD_FILE = "README.md"
_EXAMPLE_TEXT = "The house is wonderful."


class AdapterBase(NamedTuple):
    """The model that an exported adapter belongs to."""

    name: str
    #: The size to which its tables must grow first, if the run added tokens.
    vocab_size: int | None


@dataclasses.dataclass(frozen=True)
class ModelCard:
    """Whatever the user wrote goes into the code as a string literal, and never as code."""

    folder: str
    input_format: InputFormat
    tokenizer: Tokenizer
    #: With `max_new_tokens` set. None for a model that is only an encoder.
    generation: GenerationConfig | None
    base: AdapterBase | None = None
    is_embedder: bool = False

    def text(self) -> str:
        library = "sentence-transformers" if self.is_embedder else "transformers"
        parts = [f"---\nlibrary_name: {'peft' if self.base else library}\n---"]
        parts += ["# A model exported by tpuframe", *self._format()]
        parts += self._as_monot5() if self.input_format.is_reranker else self._uses()
        return "\n\n".join(parts) + "\n"

    def _uses(self) -> list[str]:
        parts = self._in_tpuframe()
        if self.is_embedder and not self.base:
            parts += self._in_sentence_transformers()
        if self.generation:
            parts += self._in_transformers()
        if self.generation and not self.base:
            parts += self._in_ctranslate2(self.generation)
        return parts

    def _as_monot5(self) -> list[str]:
        prefix = self.input_format.data_config.prefix
        form = f"{prefix}Query: QUERY Document: DOCUMENT Relevant:"
        return [
            "## As a reranker",
            "This is a monoT5. Give it each query and document in this form:",
            _block("python", _literal(form)),
            "The score is the logit of `true` less that of `false`, at the first output position.",
        ]

    def _in_sentence_transformers(self) -> list[str]:
        code = _block(
            "python",
            "from sentence_transformers import SentenceTransformer",
            "",
            f"model = SentenceTransformer({_literal(self.folder)})",
            'query = model.encode_query("What is the house like?")',
            f"print(model.similarity(query, model.encode_document({_literal(_EXAMPLE_TEXT)})))",
        )
        return ["## With sentence-transformers", code]

    def _format(self) -> list[str]:
        data = self.input_format.data
        unused = [f"{side}_field" for side in ("input", "target") if data.get(f"{side}_template")]
        keys = [key for key in FORMAT_KEYS if data.get(key) and key not in unused]
        lines = [f"{key}: {_literal(data[key])}" for key in keys]
        if prefixes := self.input_format.prefixes:
            lines.append(f"# Start each input with one of {_literal(prefixes)}.")
        if not lines:
            return []
        return [
            "## Input format",
            _block("yaml", *lines),
            f"tpuframe reads this from `{FORMAT_FILE}`. Other libraries need the code below.",
        ]

    def _in_tpuframe(self) -> list[str]:
        call = "model" if self.generation else "model.embed"
        code = "from tpuframe import pipeline", "", f"model = pipeline({_literal(self.folder)})"
        return ["## With tpuframe", _block("python", *code, f"print({call}({self._example}))")]

    def _in_transformers(self) -> list[str]:
        folder, imports, options = _literal(self.folder), [], ""
        loading = [f"model = AutoModelForSeq2SeqLM.from_pretrained({folder})"]
        names = "AutoModelForSeq2SeqLM, AutoTokenizer"
        if base := self.base:
            imports, names = ["from peft import PeftModel"], f"{names}, GenerationConfig"
            loading = [f"base = AutoModelForSeq2SeqLM.from_pretrained({_literal(base.name)})"]
            if base.vocab_size:
                loading += [f"base.resize_token_embeddings({base.vocab_size})"]
            loading += [f"model = PeftModel.from_pretrained(base, {folder})"]
            loading += [f"settings = GenerationConfig.from_pretrained({folder})"]
            options = ", generation_config=settings"
        code = self._program(
            ["import torch", *imports, f"from transformers import {names}"],
            loading,
            f"inputs = torch.tensor([encode({self._argument})])",
            "mask = torch.ones_like(inputs)",
            f"ids = model.generate(input_ids=inputs, attention_mask=mask{options})[0, 1:].tolist()",
        )
        return ["## With transformers", code]

    def _in_ctranslate2(self, settings: GenerationConfig) -> list[str]:
        # Its defaults are 2 beams, outputs of 1 to 256 tokens and inputs cut at 1,024.
        options = {
            "beam_size": settings.beams,
            "max_input_length": 0,
            "min_decoding_length": settings.min_new_tokens,
            "max_decoding_length": settings.max_new_tokens,
        }
        for key in ("length_penalty", "repetition_penalty", "no_repeat_ngram_size"):
            if getattr(settings, key) != getattr(GenerationConfig, key):
                options[key] = getattr(settings, key)
        sampling = {
            "sampling_temperature": settings.temperature or 1.0,
            "sampling_topk": settings.top_k or 0,
            "sampling_topp": settings.top_p or 1.0,
        }
        listed = options | sampling if settings.samples else options
        converted = f"{self.folder}-ct2"
        convert = ["ct2-transformers-converter", "--model", self.folder, "--output_dir", converted]
        code = self._program(
            ["import ctranslate2", "from transformers import AutoTokenizer"],
            [f"translator = ctranslate2.Translator({_literal(converted)})"],
            "(result,) = translator.translate_batch(",
            f"    [tokenizer.convert_ids_to_tokens(encode({self._argument}))],",
            *(f"    {key}={value}," for key, value in listed.items()),
            ")",
            "ids = tokenizer.convert_tokens_to_ids(result.hypotheses[0])",
        )
        return ["## With CTranslate2", _block("sh", shlex.join(convert)), code]

    def _program(self, imports: list[str], loading: list[str], *generating: str) -> str:
        """A whole script. The lines of `generating` must leave the output in `ids`."""
        decoded = "tokenizer.decode(ids, skip_special_tokens=True)"
        if self.input_format.trained_on_documents:  # Its outputs hold sentinels.
            controls = sorted(self.tokenizer.controls.ids)
            decoded = f"tokenizer.decode([i for i in ids if i not in {controls}])"
        tokenizer = f"tokenizer = AutoTokenizer.from_pretrained({_literal(self.folder)})"
        if self.input_format.data.get("truncate_field"):
            imports = ["from os.path import commonprefix", "", *imports]
        return _block(
            "python",
            *(*imports, "", tokenizer, *loading),
            _function("tokens(text)", "return tokenizer(text, add_special_tokens=False).input_ids"),
            _function(f"encode({self._argument})", *self._encoding()),
            _function(f"generate({self._argument})", *generating, f"return {decoded}"),
            f"\n\nprint(generate({self._example}))",
        )

    def _encoding(self) -> list[str]:
        """Lines that return an input's ids, as `Framing` and `Shortening` make them."""
        data, tokenizer = self.input_format.data_config, self.tokenizer
        template = data.template("input")
        # The prefix is tokenised apart from the text, as in training.
        head = [str(list(tokenizer.input_start))] if tokenizer.input_start else []
        head += [f"tokens({_literal(data.prefix)})"] if data.prefix else []
        end = f" + {list(tokenizer.input_end)}" if tokenizer.input_end else ""
        room = data.input_length - len(tokenizer.input_end)

        terms = [_literal(template.literals[0])]
        for field, literal in zip(template.fields, template.literals[1:], strict=True):
            terms += [self._value(field), _literal(literal)]

        def ids_of(terms: list[str]) -> str:
            return " + ".join([*head, f"tokens({' + '.join(x for x in terms if x != _EMPTY)})"])

        lines = [f"ids = {ids_of(terms)}"]
        if shortened := template.spelling_of(data.truncate_field):
            return [
                *lines,
                f"if len(ids) > {room}:  # Only the end of one field is cut.",
                f"    head = {ids_of(terms[: 2 * template.fields.index(shortened) + 2])}",
                "    end = len(commonprefix([ids, head]))",
                f"    del ids[end - (len(ids) - {room}) : end]",
                f"return ids{end}",
            ]
        cut = f"[:{room}]" if "input_length" in self.input_format.data else ""
        return [*lines, f"return ids{cut}{end}"]

    @property
    def _fields(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.input_format.data_config.template("input").fields))

    @property
    def _argument(self) -> str:
        return "text" if len(self._fields) == 1 else "record"

    @property
    def _example(self) -> str:
        record = {field.removesuffix(OPTIONAL): "..." for field in self._fields}
        return _literal(_EXAMPLE_TEXT if len(self._fields) == 1 else record)

    def _value(self, field: str) -> str:
        if len(self._fields) == 1:
            return "text"
        name = _literal(field.removesuffix(OPTIONAL))
        return f'(record.get({name}) or "")' if field.endswith(OPTIONAL) else f"record[{name}]"


def _literal(value: object) -> str:
    """Texts, numbers and mappings of them, in a form that Python and YAML both read."""
    return json.dumps(value, ensure_ascii=False)


_EMPTY = _literal("")


def _function(signature: str, *body: str) -> str:
    return f"\n\ndef {signature}:\n" + "\n".join(f"    {line}" for line in body)


def _block(language: str, *lines: str) -> str:
    return "\n".join([f"```{language}", *lines, "```"])
