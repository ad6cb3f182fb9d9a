"""Run contenders in turn, round after round, and give each as a ratio to the first."""

import statistics


def report(title, unit, rounds):
    """`rounds` maps each contender to its figures. Ratios are taken round by round, so that a
    machine that speeds up or slows down favours nobody."""
    print(f"\n{title}")
    baseline = next(iter(rounds.values()))
    for name, figures in rounds.items():
        ratios = [ours / theirs for ours, theirs in zip(figures, baseline, strict=True)]
        print(
            f"  {name:34}{statistics.median(figures):10,.{1 if max(figures) < 500 else 0}f} {unit}"
            f"   x{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


async def interleaved(contenders, rounds):
    """Each contender is an async function that measures itself once. One round warms up."""
    figures = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, measure in contenders.items():
            figures[name].append(await measure())
    return {name: found[1:] for name, found in figures.items()}
