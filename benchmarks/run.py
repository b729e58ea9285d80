"""Run the benchmarks, and print their results as Markdown. Name some to run only those."""

import argparse
import os
import pathlib
import platform

import jax
import language_model
import overhead
import products
import sparse
import whole_model

import hijax


def draw(speeds: dict[str, dict[int, float]], dtype: str, path: pathlib.Path) -> None:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    names = [name for name in speeds if "layout" not in name][::-1]
    colours = ["#1f6fb2" if name.startswith("hijax") else "#9aa0a6" for name in names]
    figure, panels = pyplot.subplots(
        1, len(products.ROUNDS), sharey=True, figsize=(10, 4.6), layout="constrained"
    )
    for panel, batch in zip(panels, products.ROUNDS):
        panel.bar_label(
            panel.barh(names, [speeds[n][batch] for n in names], color=colours),
            fmt="%.1f",
            padding=2,
        )
        panel.axvline(1, color="black", linewidth=0.6)
        panel.set_title(f"Batch {batch}")
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"Speed, as a multiple of dense {dtype}")
    figure.savefig(path, dpi=110)


def main() -> None:
    on_cpu = {
        "llama": lambda: whole_model.beside_llama_cpp(options.files, options.baseline),
        "styles": lambda: whole_model.in_other_styles(options.files),
        "rounding": lambda: whole_model.cost_of_rounding(options.files),
        "first-token": lambda: whole_model.first_token(options.files),
        "tracing": lambda: whole_model.tracing(options.files),
    }
    others = {
        **(on_cpu if jax.default_backend() == "cpu" else {}),
        "overhead": overhead.run,
        "sparse": sparse.run,
        "decoding": language_model.decoding,
        "memory": language_model.memory,
        "accuracy": language_model.accuracy,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of products, {', '.join(others)}")
    parser.add_argument("--chart", type=pathlib.Path, help="where to draw the products' chart")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        default="float32" if jax.default_backend() == "cpu" else "bfloat16",
        help="of the products' activations and dense weights (default: bfloat16 on an accelerator)",
    )
    parser.add_argument("--baseline", metavar="PYTHON", help="one with an older hijax, to compare")
    parser.add_argument(
        "--files", type=pathlib.Path, default="build/models", help="where to keep 5 GB of models"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - {"products", *others}:
        parser.error(f"there is no benchmark named {sorted(unknown)}")

    plugins = ", ".join(plugin.name for plugin in hijax.plugins() if not plugin.error)
    print(
        f"{jax.devices()[0].device_kind}, {platform.machine()}, {os.cpu_count()} cores; plugins: {plugins}\n"
    )
    for part in options.parts or ["products", *others]:
        if part == "products":
            text, speeds = products.run(options.dtype)
            if options.chart:
                draw(speeds, options.dtype, options.chart)
        else:
            text = others[part]()
        print(text, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
