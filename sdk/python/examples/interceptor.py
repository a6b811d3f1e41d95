"""Drops the events that contain a word."""

from edge_agent import Event, Output, count


class Config:
    def __init__(self, word: str = "DEBUG") -> None:
        if not isinstance(word, str) or not word:
            raise ValueError("`word` must be a string that is not empty")
        self.word = word.encode()


def intercept(config: Config, event: Event, out: Output) -> None:
    if config.word in event.body:
        count("dropped")
    else:
        out.keep()
