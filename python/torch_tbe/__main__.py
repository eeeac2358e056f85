"""``python -m torch_tbe`` prints what was built and what is in use."""

import torch

from . import build_info


def main() -> None:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    for name, value in {**build_info(), "torch": torch.__version__, "gpu": gpu}.items():
        text = " ".join(value) if isinstance(value, list) else "yes" if value is True else value
        print(f"{name:20}{text or 'none'}")


if __name__ == "__main__":
    main()
