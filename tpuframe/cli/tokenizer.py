"""`tpuframe tokenizer FILE... --vocab-size N --out FILE`: trains a SentencePiece vocabulary."""

import argparse

from tpuframe.errors import ConfigError, DataError, UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="data files, folders or globs, and settings such as data.text_field=body",
    )
    parser.add_argument(
        "--vocab-size",
        type=int,
        required=True,
        metavar="N",
        help="the number of pieces; T5's 100 sentinels come on top",
    )
    parser.add_argument("--out", required=True, metavar="FILE", help="the model file to write")
    parser.add_argument(
        "--max-sentences",
        type=int,
        default=500_000,
        metavar="N",
        help="learn from a sample of this many sentences (default: %(default)s)",
    )
    parser.add_argument(
        "--character-coverage",
        type=float,
        default=1.0,
        metavar="SHARE",
        help="the share of the text whose characters get pieces; 0.9995 suits Chinese and Japanese "
        "(default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    from tpuframe import storage
    from tpuframe.config.sources import parse_overrides
    from tpuframe.data import DataConfig
    from tpuframe.data.tokenizers import SentencePieceTokenizer
    from tpuframe.data.tokenizers.training import read_texts, train_tokenizer

    if not 3 < args.vocab_size < 1 << 31:
        raise UserError("--vocab-size must be above 3, for padding, EOS and unknown; T5 has 32000")
    if args.max_sentences < 1:
        raise UserError("--max-sentences must be above 0")
    if not 0.98 <= args.character_coverage <= 1:
        raise UserError("--character-coverage must be from 0.98 to 1")
    out = storage.to_path(args.out)
    if out.is_dir():
        raise UserError(
            f"--out {args.out} is a folder; name a file, such as {out / 'spiece.model'}"
        )
    in_use = UserError(f"--out {args.out} exists already; name a new file, or remove that one.")
    try:
        # The same command may be run again, but a trained model may depend on another vocabulary.
        earlier = SentencePieceTokenizer(out.read_bytes()) if out.exists() else None
    except DataError:
        raise in_use from None
    overrides = [word for word in args.files if word.startswith("data.") and "=" in word]
    try:
        config = DataConfig.from_mapping(parse_overrides(overrides).get("data", {}))
    except ConfigError as error:
        raise ConfigError((f"data.{key}", message) for key, message in error.problems) from None

    tokenizer = train_tokenizer(
        read_texts([word for word in args.files if word not in overrides], config),
        args.vocab_size,
        max_sentences=args.max_sentences,
        character_coverage=args.character_coverage,
    )
    if earlier is None:
        out.parent.mkdir(parents=True, exist_ok=True)
        storage.write_atomically(out, tokenizer.model_bytes)
    elif earlier.fingerprint != tokenizer.fingerprint:
        raise in_use
    rows = -(-tokenizer.vocab_size // 128) * 128  # A TPU works in tiles of 128.
    print(
        f"Wrote {args.vocab_size:,} pieces, which make {tokenizer.vocab_size:,} ids with the "
        f"sentinels.\nUse them with data.tokenizer={args.out} model.vocab_size={rows}"
    )
