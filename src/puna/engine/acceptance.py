"""The chance that a drafted token is accepted, learnt from the draft's confidence by online logistic regression."""

import math
from collections import deque

_LEARNING = 0.05
_MOST_LOG_ODDS = 5  # a draft that is surer than this is no more often right
_REMEMBERED = 32  # confidences
_USUAL = (0.3, 0.55, 0.8, 0.97)  # confidences, until some have been seen


class AcceptanceOdds:
    def __init__(self, like: "AcceptanceOdds | None" = None) -> None:
        self._slope: float = like._slope if like else 0.8
        self._bias: float = like._bias if like else 0.5
        self._recent: deque[float] = deque(like._recent if like else _USUAL * (_REMEMBERED // 4), _REMEMBERED)

    def chance(self, confidence: float) -> float:
        return 1 / (1 + math.exp(-self._slope * _log_odds(confidence) - self._bias))

    def usual_chances(self) -> list[float]:
        """What a token that is still to be drafted may have, each equally likely."""
        return [self.chance(confidence) for confidence in sorted(self._recent)[_REMEMBERED // 8 :: _REMEMBERED // 4]]

    def learn(self, confidence: float, right: bool) -> None:
        error = right - self.chance(confidence)
        self._bias = max(-_MOST_LOG_ODDS, min(_MOST_LOG_ODDS, self._bias + 4 * _LEARNING * error))
        self._slope = max(0, self._slope + _LEARNING * error * _log_odds(confidence))
        self._recent.append(confidence)


def _log_odds(chance: float) -> float:
    odds = max(chance, 1e-9) / max(1 - chance, 1e-9)
    return max(-_MOST_LOG_ODDS, min(_MOST_LOG_ODDS, math.log(odds)))
