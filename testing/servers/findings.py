"""What the checks find, and the table of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from completions import Answer, Prompt


@dataclass(frozen=True)
class Finding:
    check: str
    seen: str
    holds: bool

    def row(self, setup: str) -> str:
        return f"{setup:<16} {self.check:<28} {'ok' if self.holds else 'FAILED':<6}  {self.seen}"


def same_tokens(
    check: str, answers: Sequence[Answer], expected: Mapping[Prompt, Answer]
) -> Finding:
    same = sum(answer.agrees_with(expected[answer.prompt]) for answer in answers)
    return Finding(check, f"{same} of {len(answers)} answers agree", same == len(answers))
