"""What each key does. Line editing is prompt_toolkit's own, with the Emacs or vi keys."""

import time
from typing import Protocol

from prompt_toolkit.filters import Condition, vi_mode, vi_navigation_mode
from prompt_toolkit.input.ansi_escape_sequences import ANSI_SEQUENCES
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.key_binding.vi_state import InputMode
from prompt_toolkit.keys import Keys

from refold.cli.terminal.dialog import Dialog
from refold.cli.terminal.draft import Draft
from refold.cli.terminal.screen import Intent, IntentKind, Screen

_DOUBLE_PRESS_S = 1.0
_BURST_S = 0.03

# Shift-Enter, in the terminals that can tell it from Enter.
ANSI_SEQUENCES["\x1b[13;2u"] = ANSI_SEQUENCES["\x1b[27;2;13~"] = Keys.ControlJ

_INTENTS: dict[str, IntentKind] = {
    "c-r": "recall",
    "c-v": "attach",
    "s-tab": "next_mode",
}


class KeyTarget(Screen, Protocol):
    """The parts of the inline screen that keys act on."""

    draft: Draft
    dialog: Dialog | None

    def flash(self, hint: str, for_s: float) -> None: ...

    def turn_to_draft(self) -> bool: ...

    def return_to_shell(self) -> None: ...

    def edit_outside(self) -> None: ...

    def open_transcript(self) -> None: ...


class Keyboard:
    def __init__(self, screen: KeyTarget) -> None:
        self._screen, self._draft = screen, screen.draft
        self._pressed: dict[str, float] = {}
        self.bindings = KeyBindings()
        add = self.bindings.add

        @Condition
        def answering() -> bool:
            return screen.dialog is not None and screen.dialog.has_keys

        @Condition
        def in_menu() -> bool:
            return answering() and screen.dialog is not None and not screen.dialog.has_field

        @Condition
        def editing() -> bool:
            """Whether Esc should leave vi's insert mode. With nothing typed, it keeps its use."""
            has_text = bool(self._draft.buffer.text) and not answering()
            return vi_mode() and has_text and not vi_navigation_mode()

        add("escape", filter=editing, eager=True)(self._leave_insert_mode)
        # With the vi keys the timeout is long, so Esc must not wait for a key that may follow.
        add("escape", filter=~editing, eager=vi_mode)(self._escape)
        add("c-c")(self._cancel)
        add("c-j")(self._newline)
        add("c-z")(lambda event: screen.return_to_shell())
        add("c-l")(lambda event: event.app.renderer.clear())
        add("c-o")(lambda event: screen.open_transcript())
        add("tab")(self._tab)
        add(Keys.BracketedPaste)(self._paste)
        for keys, step in ((("up", "c-p"), -1), (("down", "c-n"), 1)):
            for key in keys:
                add(key)(lambda event, step=step: self._move(step))

        add("enter", filter=answering)(self._answer)
        add(Keys.Any, filter=in_menu)(self._type_in_menu)

        add("enter", filter=~answering)(self._enter)
        add("escape", "enter", filter=~answering)(self._follow_up)
        add("backspace", filter=~answering)(lambda event: self._draft.backspace())
        add("c-d", filter=~answering)(self._delete_or_leave)
        add("c-g", filter=~answering)(lambda event: screen.edit_outside())
        for key, kind in _INTENTS.items():
            add(key, filter=~answering)(lambda event, a=kind: self._intend(a))
        # With text in the draft, Ctrl-B still moves the cursor.
        is_empty = Condition(lambda: not self._draft.buffer.text)
        add("c-b", filter=~answering & is_empty)(lambda event: self._intend("background"))
        add("c-r", filter=vi_navigation_mode)(lambda event: event.current_buffer.redo())

    def _intend(self, kind: IntentKind, text: str = "") -> None:
        self._screen.intents.put_nowait(Intent(kind, text))

    def _again(self, what: str, within_s: float) -> bool:
        last = self._pressed.get(what, 0.0)
        self._pressed[what] = time.monotonic()
        return self._pressed[what] - last < within_s

    def _is_pasted(self, event: KeyPressEvent) -> bool:
        """Detect a paste without bracketed paste mode: its keys arrive faster than anyone types."""
        following = event.key_processor.input_queue
        if following and (following[0].data >= " " or following[0].data in ("\t", "\n", "\r")):
            self._again("paste", _BURST_S)
            return True
        return time.monotonic() - self._pressed.get("paste", 0.0) < _BURST_S

    def _enter(self, event: KeyPressEvent) -> None:
        draft = self._draft
        if self._is_pasted(event):
            following = event.key_processor.input_queue
            if not (following and following[0].key == Keys.ControlJ):
                draft.buffer.insert_text("\n")
        elif draft.buffer.document.char_before_cursor == "\\" and draft.buffer.cursor_position:
            draft.buffer.delete_before_cursor()
            draft.buffer.insert_text("\n")
        elif (not draft.completions or draft.accept_completion().sends) and draft.text.strip():
            self._intend("send", draft.take())
            event.app.vi_state.reset()

    def _follow_up(self, event: KeyPressEvent) -> None:
        if self._screen.view.is_working and self._draft.text.strip():
            self._intend("follow_up", self._draft.take())
        else:
            self._newline(event)

    def _newline(self, event: KeyPressEvent) -> None:
        self._screen.turn_to_draft()
        event.current_buffer.insert_text("\n")

    def _paste(self, event: KeyPressEvent) -> None:
        if self._screen.turn_to_draft():
            self._draft.paste(event.data)
        else:
            event.current_buffer.insert_text("\n".join(event.data.splitlines()))

    def _tab(self, event: KeyPressEvent) -> None:
        dialog = self._screen.dialog
        if dialog and dialog.has_keys:
            self._screen.turn_to_draft()
        elif self._draft.completions:
            self._draft.accept_completion()
        elif self._is_pasted(event):
            self._draft.buffer.insert_text("\t")
        elif dialog:
            dialog.has_keys = True
        else:
            self._draft.suggest()

    def _move(self, step: int) -> None:
        dialog, is_empty = self._screen.dialog, not self._draft.buffer.text
        if dialog and (dialog.has_keys or is_empty):
            dialog.has_keys = True
            dialog.move(step)
        elif is_empty and step < 0 and self._screen.view.has_queued:
            self._intend("take_back")
        else:
            self._draft.move(step)

    def _answer(self, event: KeyPressEvent) -> None:
        if self._screen.dialog:
            self._screen.dialog.accept()

    def _type_in_menu(self, event: KeyPressEvent) -> None:
        """Select by key, or type into the draft. One key never answers: it may start a prompt."""
        dialog, key = self._screen.dialog, event.data
        if dialog is None or not key.isprintable():
            return
        if not dialog.typed and key.lower() in dialog.menu.keys:
            dialog.selected = dialog.menu.keys.index(key.lower())
            dialog.typed = key if dialog.menu.unrequested else ""
        elif self._screen.turn_to_draft():
            self._draft.buffer.insert_text(dialog.typed + key)
            dialog.selected = dialog.menu.selected
            dialog.typed = ""

    def _leave_insert_mode(self, event: KeyPressEvent) -> None:
        following = event.key_processor.input_queue
        if following and following[0].key == Keys.Enter:  # Together, these are Alt-Enter.
            following.popleft()
            self._follow_up(event)
            return
        buffer, state = event.current_buffer, event.app.vi_state
        if state.input_mode != InputMode.NAVIGATION:
            buffer.cursor_position += buffer.document.get_cursor_left_position()
        state.input_mode = InputMode.NAVIGATION
        buffer.exit_selection()
        self._draft.completions = []

    def _escape(self, event: KeyPressEvent) -> None:
        screen = self._screen
        if self._draft.completions:
            self._draft.completions = []
        elif not self._back_out():
            if self._again("escape", _DOUBLE_PRESS_S):
                self._intend("rewind")
            else:
                screen.flash("Esc again to rewind", _DOUBLE_PRESS_S)

    def _cancel(self, event: KeyPressEvent) -> None:
        if self._back_out():
            return
        if self._draft.buffer.text:
            self._draft.take()
            event.app.vi_state.reset()
        elif self._again("cancel", 2 * _DOUBLE_PRESS_S):
            self._intend("leave")
        else:
            self._screen.flash("Ctrl-C again to leave", 2 * _DOUBLE_PRESS_S)

    def _back_out(self) -> bool:
        screen = self._screen
        if screen.dialog and not screen.dialog.menu.unrequested:
            screen.dialog.close()
        elif screen.view.is_working:
            screen.view.stop()
        else:
            return False
        return True

    def _delete_or_leave(self, event: KeyPressEvent) -> None:
        if self._draft.buffer.text:
            self._draft.buffer.delete()
        else:
            self._intend("leave")
