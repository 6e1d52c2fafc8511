from multiprocessing.connection import Listener
from types import SimpleNamespace


def trainer_init(init_info):
    with Listener((init_info["master_address"], init_info["master_port"])) as listener:
        return SimpleNamespace(group=SimpleNamespace(store=listener.accept()))
