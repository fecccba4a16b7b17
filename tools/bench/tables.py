"""The results as Markdown tables, which read well in a terminal too."""

from tapgate.gates.report.text import printable
from tapgate.model.memory.units import format_size
from tapgate.tools.bench.ratios import decode_ratios, prefill_ratios, targets
from tapgate.tools.bench.results import Figure, Profile, Results
from tapgate.tools.table import table


def render_tables(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    lines = [
        f"{results.model} on {results.device}",
        f"Versions: {versions}.",
        f"Prompts: {results.prompts}. Copy rate: {results.copy_bytes_per_s / 1e9:,.0f} GB/s, read plus written.",
        "Rates are medians, with the least and the greatest sample in brackets.",
    ]
    sections = [_loads(results), _decode(results), _prefill(results), _targets(results), _types(results)]
    sections += [_profile(profile, results.copy_bytes_per_s) for profile in results.profiles]
    for section in [*sections, results.notices]:
        lines += ["", *section] if section else []
    return "\n".join(map(printable, lines))


def _cell(value: float | None, style: str) -> str:
    return "" if value is None else style.format(value)


def _figure(figure: Figure) -> str:
    style = ",.0f" if figure.median >= 100 else ",.2f"
    spread = f"{figure.low:{style}}-{figure.high:{style}}" if figure.samples > 1 else "1 sample"
    return f"{figure.median:{style}} ({spread})"


def _loads(results: Results) -> list[str]:
    rows = [
        [
            load.setup,
            f"{load.n_cpu_moe}",
            f"{load.chunk}",
            format_size(load.card_bytes),
            format_size(load.host_bytes),
            f"{load.load_s:.1f}",
            f"{load.warm_up_s:.1f}",
        ]
        for load in results.loads
    ]
    return table(["Engine", "--n-cpu-moe", "Chunk", "GPU", "Host", "Load, s", "Compile and warm-up, s"], rows)


def _decode(results: Results) -> list[str]:
    columns = {
        "acceptance": ("Accepted", "{:.0%}"),
        "cache_hit_rate": ("Cache hits", "{:.0%}"),
        "gain": ("Over plain", "{:.2f}x"),
        "pass_in_plain_steps": ("Pass, in steps", "{:.2f}"),
        "of_shallow": ("Of shallow", "{:.0%}"),
        "gb_per_s": ("GB/s", "{:,.0f}"),
        "of_copy_rate": ("Of copy", "{:.0%}"),
        "over_llama": ("Over llama.cpp", "{:.2f}x"),
    }
    rows = []
    for case in sorted(results.decode, key=lambda case: case.context):
        ratios = decode_ratios(results, case)
        name = case.engine + f", {case.slots} slots" * (case.slots > 1) + ", sampled" * case.sampled
        measured = [name, f"{case.context:,}", "auto" if case.auto else str(case.depth), _figure(case.tokens_per_s)]
        rows.append(measured + [_cell(ratios[key], style) for key, (_, style) in columns.items()])
    return table(["Decode", "Context", "Depth", "Tokens/s", *(title for title, _ in columns.values())], rows)


def _prefill(results: Results) -> list[str]:
    rows = []
    for case in sorted(results.prefill, key=lambda case: case.tokens):
        ratios = prefill_ratios(results, case)
        measured = [case.engine, f"{case.tokens:,}", "on" if case.depth else "off", _figure(case.tokens_per_s)]
        rows.append([*measured, _cell(ratios["lost_to_draft"], "{:.1%}"), _cell(ratios["over_llama"], "{:.2f}x")])
    return table(["Prefill", "Tokens", "Draft", "Tokens/s", "Lost to the draft", "Over llama.cpp"], rows)


def _targets(results: Results) -> list[str]:
    rows = [
        [t.name, f"{t.value:.3f}", f"{t.goal} or {'less' if t.at_most else 'more'}", "yes" if t.met else "no"]
        for t in targets(results)
        if t.value is not None
    ]
    return table(["Ratio", "Measured", "Goal on an H100", "Met"], rows)


def _types(results: Results) -> list[str]:
    rows = []
    for case in results.types:
        rate = case.bytes / case.us.median * 1e6
        shape = " x ".join(map(str, case.shape))
        rows.append(
            [case.type, shape, _figure(case.us), f"{rate / 1e9:,.0f}", f"{rate / results.copy_bytes_per_s:.0%}"]
        )
    return table(["Type", "Matrix", "us", "GB/s", "Of copy"], rows)


def _profile(profile: Profile, copy_rate: float) -> list[str]:
    total = sum(kernel.us for kernel in profile.kernels)
    rows = []
    for kernel in profile.kernels:
        floor = kernel.bytes / copy_rate * 1e6 if kernel.bytes else None
        rows.append(
            [
                kernel.name[:60],
                f"{kernel.launches:g}",
                f"{kernel.us:,.1f}",
                f"{kernel.us / total:.1%}",
                f"{kernel.us / kernel.launches:,.1f}",
                _cell(kernel.bytes / 1e6 if kernel.bytes else None, "{:,.1f}"),
                _cell(floor, "{:,.1f}"),
            ]
        )
    moved = sum(kernel.bytes or 0 for kernel in profile.kernels)
    launches = sum(kernel.launches for kernel in profile.kernels)
    floor = moved / copy_rate * 1e6
    rows.append(["all", f"{launches:g}", f"{total:,.1f}", "", "", f"{moved / 1e6:,.1f}", f"{floor:,.1f}"])
    return table([profile.title, "Launches", "us", "Share", "us each", "MB", "Floor, us"], rows)
