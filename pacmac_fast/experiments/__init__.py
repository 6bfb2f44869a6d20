"""Comparisons, the reproduction of the paper, the robustness study and the benchmark."""
