"""The settings for generating text that a seq2seq run chooses, where the user leaves them open."""

from dataclasses import asdict, dataclass, replace

from fedloom.config.training import GenerationOptions

ROUGES = ("rouge1", "rouge2", "rougeL")
NGRAM_SIZES = (3, 6, 12)  # the values that --no-repeat is chosen from
MIN_LENGTHS = (4, 8, 16, 32)  # those for --min-new-tokens, beside 1
# How many training targets begin with a special token, have an n-gram of tokens twice, or have under so many tokens.
TARGET_COUNTS = (
    "begin_blank",
    *(f"repeat_{size}" for size in NGRAM_SIZES),
    *(f"under_{length}" for length in MIN_LENGTHS),
)


@dataclass(frozen=True)
class Decoding:
    """Each field is the option of the same name."""

    beams: int
    min_new_tokens: int
    no_repeat: int


GREEDY = Decoding(beams=1, min_new_tokens=0, no_repeat=0)
FIXED_DECODING = Decoding(beams=1, min_new_tokens=1, no_repeat=3)  # for seq2seq, if nothing is known of the targets


def with_given(decoding: Decoding, options: GenerationOptions) -> Decoding:
    """Return these settings, with those that the user gave in their place."""
    return replace(decoding, **options.model_dump(include=set(asdict(decoding)), exclude_none=True))
