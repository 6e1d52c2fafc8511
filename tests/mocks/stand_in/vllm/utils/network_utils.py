import socket


def get_ip():
    return "127.0.0.1"


def get_open_port():
    with socket.create_server((get_ip(), 0)) as listener:
        return listener.getsockname()[1]
