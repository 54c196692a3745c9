"""Data readers for lmloom."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add(
        "data",
        "text",
        "lmloom_data.text:Text",
        "Plain text, or a field of JSON Lines, CSV or Parquet",
        default=True,
    )
    registry.add(
        "data", "table", "lmloom_data.table:Table", "Labelled texts in CSV, JSON Lines or Parquet"
    )
    registry.add("data", "conll", "lmloom_data.conll:CoNLL", "Tagged words in CoNLL or CoNLL-U")
    registry.add(
        "data", "pairs", "lmloom_data.pairs:Pairs", "Sources and targets, or prompts and answers"
    )
    registry.add(
        "data", "preferences", "lmloom_data.preferences:Preferences", "Chosen and rejected answers"
    )
    registry.add(
        "data", "chat", "lmloom_data.chat:Chat", "Conversations: OpenAI, ShareGPT or Alpaca"
    )
    registry.add("data", "mixture", "lmloom.defaults:Mixture", "Several corpora, mixed by weight")
    registry.add("data", "tokens", "lmloom.defaults:TokenFiles", "Token ids in .bin or .npy files")
    for name, cls, summary in (
        ("windows", "Windows", "Windows of a stream, in random order"),
        (
            "truncated-bptt",
            "TruncatedBPTT",
            "A stream in order, with the recurrent state carried on",
        ),
        ("length-grouped", "LengthGrouped", "Whole examples, in batches of like lengths"),
        ("shuffled", "Shuffled", "Whole examples or packed rows, in random order"),
    ):
        registry.add("loader", name, f"lmloom.defaults:{cls}", summary)
