from dataclasses import dataclass


@dataclass(frozen=True)
class Tile:
    x: int
