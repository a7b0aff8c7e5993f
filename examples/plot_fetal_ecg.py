"""Plot the README's figure from the simulated fetal ECG. Run it from the repository's root."""

import matplotlib.pyplot as plt
import numpy as np

import widrow

PLOTTED_SAMPLE_COUNT = 1500

recording = widrow.read("examples/simulated_fetal_ecg.csv")
abdomen = recording["abdomen*"][:, 0]
cleaned = widrow.cancel(abdomen, recording["chest*"], fs=recording.fs).cleaned

times = np.arange(PLOTTED_SAMPLE_COUNT) / recording.fs
figure, (input_axes, output_axes) = plt.subplots(2, sharex=True, figsize=(9, 3.2), layout="constrained")
input_axes.plot(times, abdomen[:PLOTTED_SAMPLE_COUNT], color="0.45", linewidth=0.8)
input_axes.set_title("Before: maternal ECG (simulated)", loc="left")
output_axes.plot(times, cleaned[:PLOTTED_SAMPLE_COUNT], linewidth=0.8)
output_axes.set_title("After: fetal ECG", loc="left")
output_axes.set(xlabel="Time (s)", xlim=(0, times[-1]))
figure.supylabel("µV", fontsize="medium")
figure.savefig("docs/fetal.png", dpi=100)
