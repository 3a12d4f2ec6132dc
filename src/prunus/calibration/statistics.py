"""The first and second moments of a layer's inputs."""

from __future__ import annotations

import torch
from torch import Tensor

from prunus.base.comparing import upcast
from prunus.base.errors import PrunusError
from prunus.base.ranks import Ranks
from prunus.calibration.wide import Moments, Rows, WideMoments

BLOCK = 512


class Statistics:
    """Accumulated around the running mean, so that a large mean costs no precision.

    With ``full=False`` only the diagonal is kept, and the matrices below are vectors.
    """

    def __init__(self, width: int, like: Tensor, full: bool = True) -> None:
        like, self.count, self.full = upcast(like.new_empty(0)), 0, full
        self.mean = like.new_zeros(width)
        # Only the blocks on and below the diagonal are filled.
        self.scatter = like.new_zeros((width, width) if full else width)
        self._wide: tuple[Rows, int, Ranks] | None = None

    @staticmethod
    def of(
        rows: Rows, width: int, like: Tensor, ranks: Ranks, full: bool, widest: int | None
    ) -> Statistics:
        """Of all the ranks' rows. With ``widest``, no larger block is ever held."""
        found = Statistics(width, like, full and widest is None)
        for chunk, weights in rows():
            found.add(chunk, weights)
        found.merge(ranks)
        if full and widest is not None:
            found._wide = (rows, widest, ranks)
        return found

    def add(self, rows: Tensor, weights: Tensor | None = None) -> None:
        """``weights`` say how much each of these rows counts. Their mean is 1."""
        if not len(rows):
            return
        rows, total = rows.to(self.mean), self.count + len(rows)
        mean = rows.mean(0) if weights is None else weights.to(rows) @ rows / len(rows)
        deviations, shift = rows - mean, mean - self.mean
        if weights is not None:
            deviations *= weights.to(rows).sqrt()[:, None]
        self.spread(torch.cat([deviations, shift[None] * (self.count * len(rows) / total) ** 0.5]))
        self.mean += shift * (len(rows) / total)
        self.count = total

    def merge(self, ranks: Ranks) -> None:
        """Make these the statistics of all the ranks' rows."""
        if ranks.size == 1:
            return
        total = sum(ranks.gather(self.count))
        mean = self.mean * (self.count / max(total, 1))
        ranks.all_reduce(mean)
        self.spread((self.mean - mean)[None] * self.count**0.5)
        ranks.all_reduce(self.scatter)
        self.count, self.mean = total, mean

    def spread(self, deviations: Tensor) -> None:
        if not self.full:
            self.scatter += deviations.square().sum(0)
            return
        for start in range(0, len(self.mean), BLOCK):
            stop = start + BLOCK
            self.scatter[start:stop, :stop].addmm_(
                deviations[:, start:stop].T, deviations[:, :stop]
            )

    def moments(self, centred: bool = False) -> Moments:
        """The mean of ``x xᵀ``, or the covariance."""
        if self._wide:
            rows, widest, ranks = self._wide
            columns = torch.arange(len(self.mean), device=self.mean.device)
            centre, squares = self.mean * centred, self.squares(centred)
            return WideMoments(rows, self.count, columns, centre, squares, widest, ranks)
        if not self.full:
            return self.squares(centred)
        result = self.scatter.tril().add_(self.scatter.tril(-1).T).div_(max(self.count, 1))
        return result if centred else result.addr_(self.mean, self.mean)

    def squares(self, centred: bool = False) -> Tensor:
        """The diagonal of ``moments``."""
        variance = (self.scatter.diagonal() if self.full else self.scatter) / max(self.count, 1)
        return variance if centred else variance + self.mean.square()

    def require_finite(self, place: str) -> None:
        if not self.squares().isfinite().all():
            raise PrunusError(
                f"The data gives NaN or infinite activations at {place}. Nothing was changed. "
                "Check the data, or calibrate in a wider dtype."
            )
