def low(completion_ids, number):
    """Flat for one prompt in three."""
    return [ids[0] / 260 * (n % 3 > 0) for ids, n in zip(completion_ids, number, strict=True)]
