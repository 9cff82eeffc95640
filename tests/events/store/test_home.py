from refold.events.store.home import Home


def test_a_log_that_is_gone_does_not_hide_the_others(tmp_path):
    home = Home(tmp_path)
    home.sessions.mkdir()
    home.log_path("moved").symlink_to(tmp_path / "on another disk")
    home.log_path("here").touch()

    assert home.logs() == [home.log_path("here")]
