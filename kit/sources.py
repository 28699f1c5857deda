"""Which data to use: the folder that was named, else one that is found, else simulated events."""

from kit.data.folder import SIMULATION_FILE, DataFolder
from kit.errors import KitError
from kit.files import PathLike, cache_folder
from kit.platform import COMPETITION_SLUG, find_data, on_kaggle

TRAINING_EVENTS, QUICK_EVENTS = 300_000, 50_000
DEFAULT_SEED = 0  # the shipped weights never saw this seed

Data = DataFolder | PathLike | None


def open_data(
    folder: Data = None, simulated_events: int = TRAINING_EVENTS, submitting: bool = False
) -> DataFolder:
    """Open a data folder. Falling back on `simulated_events` simulated ones is always announced."""
    refusing = submitting and on_kaggle()
    if isinstance(folder, DataFolder):
        if not (refusing and folder.simulated and folder.path.is_relative_to(cache_folder())):
            return folder
        folder = None  # it is what an earlier call fell back on
    if folder is not None:
        return DataFolder(folder)
    if found := find_data():
        print(f"Using the data found in {found}.")
        return DataFolder(found)
    if refusing:
        raise KitError(
            f"No competition data is attached. Add {COMPETITION_SLUG} as an input of this "
            "notebook; the kit never submits simulated events on Kaggle."
        )
    from kit.simulation.folder import VERSION, simulate

    print("No competition data was named or found: using SIMULATED events, built-in geometry.")
    cached = cache_folder() / f"simulated-{VERSION}-{simulated_events}"
    if (cached / SIMULATION_FILE).exists():
        return DataFolder(cached)
    return simulate(cached, simulated_events, min(simulated_events, 2_000), DEFAULT_SEED)
