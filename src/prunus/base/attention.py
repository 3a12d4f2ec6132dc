"""``nn.MultiheadAttention`` without the demand that the heads fill the embedding."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class MultiheadAttention(nn.MultiheadAttention):
    """The same call and state-dict keys, with ``num_heads * head_dim`` free of ``embed_dim``."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is a hint, which needs the attn_mask too.")
        batched = query.dim() == 3
        inputs = [self._batch_first(x) if batched else x[None] for x in (query, key, value)]
        q, k, v = self._project(inputs)
        mask = self._mask(q, k, attn_mask, key_padding_mask)
        dropout = self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            scores = q @ k.transpose(-2, -1) * self.head_dim**-0.5
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        out = F.linear(mixed.transpose(1, 2).flatten(2), self.out_proj.weight, self.out_proj.bias)
        if batched:
            return self._batch_first(out).contiguous(), weights
        return out[0], None if weights is None else weights[0]

    def _batch_first(self, x: Tensor) -> Tensor:
        return x if self.batch_first else x.transpose(0, 1)

    def _project(self, inputs: list[Tensor]) -> list[Tensor]:
        """Queries, keys and values as (batch, head, position, feature)."""
        weights: list[Tensor] = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        if self.in_proj_weight is not None:
            weights = list(self.in_proj_weight.chunk(3))
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        parts = zip(inputs, weights, biases, (None, self.bias_k, self.bias_v), strict=True)
        result = []
        for index, (x, weight, bias, extra) in enumerate(parts):
            x = F.linear(x, weight, bias)
            if extra is not None:
                x = torch.cat([x, extra.expand(x.shape[0], 1, -1)], dim=1)
            if index and self.add_zero_attn:
                x = F.pad(x, (0, 0, 0, 1))
            result.append(x.unflatten(-1, (self.num_heads, self.head_dim)).transpose(1, 2))
        return result

    def _mask(
        self, q: Tensor, k: Tensor, pairs: Tensor | None, keys: Tensor | None
    ) -> Tensor | None:
        if pairs is not None and pairs.dim() == 3:
            pairs = pairs.view(q.shape[0], self.num_heads, *pairs.shape[1:])
        if keys is not None:
            keys = keys.view(q.shape[0], 1, 1, -1)
        total = None
        for mask in (pairs, keys):
            if mask is not None:
                if mask.dtype == torch.bool:
                    mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(mask, -torch.inf)
                total = mask if total is None else total + mask
        return None if total is None else F.pad(total, (0, k.shape[2] - total.shape[-1]))


def fits_stock(module: nn.MultiheadAttention) -> bool:
    inner = module.num_heads * module.head_dim
    return bool(inner == module.embed_dim == module.out_proj.out_features)
