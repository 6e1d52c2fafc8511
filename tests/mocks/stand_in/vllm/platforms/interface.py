class Platform:
    def is_unspecified(self):
        return False
