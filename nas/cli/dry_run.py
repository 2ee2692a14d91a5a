"""How `nas search --dry-run` prints what a search would cost."""

import math
from typing import Any

import nas
from nas.cli.options import Format
from nas.cli.output import print_csv, print_json, print_notes, print_table
from nas.shape.summary import summary
from nas.units import format_count, format_duration, format_quantity


def print_dry_run(estimate: dict[str, Any], format: Format) -> None:
    if format is Format.json:
        print_json(estimate)
        return
    space = estimate["space"]
    rows = [
        (
            "Space",
            f"{space['kind']}: {'' if space['all_counted'] else 'more than '}{space['shapes']:,} shapes",
        ),
        *((f"  {name}", knob) for name, knob in space["knobs"].items()),
        ("Baseline", _describe_shape(estimate["baseline"]) if estimate["baseline"] else "none"),
        *([("Its proxy", _describe_shape(estimate["proxy"]))] if estimate["proxy"] else []),
        *(("Sample", _describe_shape(shape)) for shape in estimate["samples"]),
        ("Trials", f"{estimate['trials']}, up to {estimate['workers']} at a time"),
        (
            "Rungs",
            ", ".join(f"{format_count(tokens)} tokens" for tokens in estimate["rungs"]) or "none",
        ),
        ("Memory", _describe_memory(estimate["memory"])),
    ]
    # A service of an earlier version sends no plan, cost, gap, corpus or notes.
    plan = estimate.get("plan")
    rows += _plan_rows(plan) if plan else _phase_rows(estimate["phases"])
    rows += _cost_rows(cost) if (cost := estimate.get("cost")) else []
    if (gap := estimate.get("detectable_gap")) is not None:
        beside = (
            f"; {estimate['prior_gap']:.2f}% with the prior alone"
            if estimate["rungs"]
            else ", from the prior alone"
        )
        rows.append(("Detectable gap", f"about {gap:.2f}% of the loss at full size (90%){beside}"))
    if estimate["not_estimated"]:
        rows.append(("Not estimated", f"the time for {', '.join(estimate['not_estimated'])}"))
    corpus, notes = estimate.get("corpus"), estimate.get("notes", ())
    if corpus:
        sizes = f"{corpus['train_tokens']:,} tokens to train on, {corpus['validation_tokens']:,} held out"
        rows.append(("Corpus", f"{sizes}; a vocabulary of {corpus['vocab']:,}"))
    if text := estimate.get("text"):
        needed, wanted, available = (format_count(text[key]) for key in ("needed", "wanted", "available"))
        more = f"; the compute could use {wanted}" if text["wanted"] > text["needed"] else ""
        rows.append(("Text", f"the longest run reads {needed} tokens, and the corpus has {available}{more}"))
    if larger := estimate.get("with_enough_text"):
        more_rows = [*_plan_rows(larger["plan"]), *_cost_rows(larger["cost"])]
        more_rows.append(("Memory", _describe_memory(larger["memory"])))
        if (gap := larger["plan"]["detectable_gap"]) is not None:
            more_rows.append(("Detectable gap", f"about {gap:.2f}%"))
        rows.append(
            ("With more text", f"{format_count(estimate['text']['wanted'])} tokens would give this plan")
        )
        rows += [(f"  {item}", value) for item, value in more_rows]
    if format is Format.csv:
        rows += [("Note", note) for note in notes]
        print_csv([{"item": item.strip(), "value": value} for item, value in rows])
    else:
        print_table(["", ""], rows)
        print_notes(notes)


def _phase_rows(phases: dict[str, Any]) -> list[tuple[str, str]]:
    rows, total = [], sum(phase["tokens"] for phase in phases.values())
    for name, phase in phases.items() if total else ():
        time = f", about {format_duration(phase['seconds'])}" if phase["seconds"] else ""
        tokens = format_count(phase["tokens"])
        rows.append((name.title(), f"{phase['tokens'] / total:.0%}: about {tokens} tokens{time}"))
    return rows


def _plan_rows(plan: dict[str, Any]) -> list[tuple[str, str]]:
    from nas.engine.plan.proxy_plan import Step

    proxy, compute = plan["proxy"], plan["compute"]
    batch = f"automatic: a context of {proxy['context']:,}, and {proxy['batch_tokens']:,} tokens per batch"
    if (scale := proxy["lr_scale"]) != 1:
        batch += f", at {scale:g} times the usual learning rates"
    if share := plan["muon_share"]:
        batch += f"; Muon takes up to {share:.0%} of a step"
    return [
        ("Plan", batch),
        ("  every trial", str(Step(proxy["params"], [proxy["tokens"]]))),
        *(("  the best", str(Step(**step))) for step in plan["steps"]),
        ("Compute", f"{format_duration(compute)}, over all workers"),
        *(
            (f"  {purpose}", f"{seconds / compute:.0%}: about {format_duration(seconds)}")
            for purpose, seconds in plan["split"].items()
        ),
    ]


def _cost_rows(cost: dict[str, Any]) -> list[tuple[str, str]]:
    allowed = f", of the {format_duration(cost['allowed'])} allowed" if cost["allowed"] else ""
    wall = f"about {format_duration(cost['wall'])}"
    if "hardware" not in cost:
        return [
            ("Cost", f"about {format_duration(cost['seconds'])} of compute{allowed}"),
            ("Wall time", wall),
        ]
    hours = f"{float(format(cost['gpu_hours'], '.3g')):,g} GPU-hours"
    if not math.isclose(3600 * cost["gpu_hours"], cost["seconds"]):
        hours += f", which is {format_duration(cost['seconds'])} of the workers' time"
    steps = (
        f", with {cost['mode']} steps" if cost["mode"] else ", if your trainer is as fast as the built-in one"
    )
    return [
        ("Cost", f"about {hours}{allowed} (predicted{steps})"),
        ("Wall time", f"{wall} on {cost['gpus']:,} x {cost['hardware']}"),
    ]


def _describe_memory(memory: dict[str, Any]) -> str:
    host, job = (format_quantity(memory[key], "bytes") for key in ("host", "job"))
    if (gpu := memory.get("gpu")) and not memory["of_training"]:
        return f"a GPU has {format_quantity(gpu, 'bytes')}; what your trainer takes is not known"
    if gpu:
        return f"a trial takes up to about {job} of a GPU's {format_quantity(gpu, 'bytes')}; the hosts {host}"
    return f"about {host}; one job's tensors take {job}"


def _describe_shape(data: dict[str, Any]) -> str:
    shape = nas.Shape.from_dict(data)
    return f"{summary(shape)}; {shape.params.total:,} parameters"
