from offlinekit.formats.common.probe import Probe


def detect(probe: Probe) -> bool:
    return False


def open_id(text: str, options: object) -> None:
    return None


def known_ids() -> list[str]:
    return []
