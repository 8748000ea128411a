"""Rows and gradients as they travel. As int8, each row has a float32 scale of its own."""

import torch

WIRES = "float32", "bfloat16", "int8"


def row_bytes(wire: str, dim: int) -> int:
    return {"float32": 4 * dim, "bfloat16": 2 * dim, "int8": dim + 4}[wire]


def encode(rows: torch.Tensor, wire: str) -> torch.Tensor:
    """From float32 [n, dim] to uint8 [n, row_bytes]."""
    if wire != "int8":
        data = rows.to(getattr(torch, wire)).flatten().view(torch.uint8)
        return data.view(len(rows), row_bytes(wire, rows.shape[1]))
    scales = rows.abs().amax(1, keepdim=True) / 127  # what is not finite stays so
    codes = (rows / scales.clamp_min(1e-37)).round_().nan_to_num_().to(torch.int8)
    return torch.cat([scales.flatten().view(torch.uint8).view(-1, 4), codes.view(torch.uint8)], 1)


def decode(data: torch.Tensor, wire: str, dim: int) -> torch.Tensor:
    """From contiguous uint8 [n, row_bytes]."""
    if wire != "int8":
        return data.flatten().view(getattr(torch, wire)).view(len(data), dim).float()
    scales = data[:, :4].flatten().clone().view(torch.float32)
    return data[:, 4:].view(torch.int8) * scales[:, None]


def joined(parts: list[torch.Tensor], counts: list[list[int]]) -> tuple[torch.Tensor, list[int]]:
    """One flat tensor, rank after rank, and their sizes. Part i has counts[i][rank] rows."""
    pieces = [part.split(sizes) for part, sizes in zip(parts, counts, strict=True)]
    by_rank = list(zip(*pieces, strict=True))
    sizes = [sum(piece.numel() for piece in mail) for mail in by_rank]
    if len(parts) == 1:
        return parts[0].flatten(), sizes
    device = max(parts, key=lambda part: part.is_cuda).device
    flat = [piece.flatten().to(device) for mail in by_rank for piece in mail]
    return torch.cat(flat), sizes


def parted(data: torch.Tensor, widths: list[int], counts: list[list[int]]) -> list[torch.Tensor]:
    """The reverse of `joined`."""
    if len(widths) == 1:
        return [data.view(sum(counts[0]), widths[0])]
    by_rank = zip(*counts, strict=True)
    pieces = data.split([n * w for rows in by_rank for n, w in zip(rows, widths, strict=True)])
    flats = [torch.cat(pieces[i :: len(widths)]) for i in range(len(widths))]
    return [flat.view(sum(n), w) for flat, n, w in zip(flats, counts, widths, strict=True)]
