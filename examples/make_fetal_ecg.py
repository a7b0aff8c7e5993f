"""Write simulated_fetal_ecg.csv, the recording that `widrow demo fetal-ecg` shows. The data are synthetic."""

from pathlib import Path

import numpy as np

from widrow.demos.ecg_simulation import simulate_fetal_ecg

if __name__ == "__main__":
    times, abdomen, chest, _ = simulate_fetal_ecg()
    column_names = ["time [s]"] + [f"{site}_{lead} [uV]" for site in ("abdomen", "chest") for lead in (1, 2, 3)]
    np.savetxt(
        Path(__file__).with_name("simulated_fetal_ecg.csv"),
        np.column_stack([times, abdomen, chest]),
        fmt=["%.3f"] + ["%.2f"] * 6,
        delimiter=",",
        header=",".join(column_names),
        comments="",
    )
