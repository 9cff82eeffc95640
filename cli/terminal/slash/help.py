"""The text of /help: the keys, and what each command needs beyond its summary."""

KEYS = (
    ("Enter", "Send. During a turn, the model gets it after the running call"),
    ("Alt-Enter", "During a turn, send when the turn ends. Up takes it back"),
    ("Ctrl-J", "Insert a new line. So does \\ followed by Enter"),
    ("Esc, Ctrl-C", "Stop the turn"),
    ("Esc Esc", "Rewind to an earlier prompt"),
    ("Ctrl-O", "Open the whole transcript, with reasoning and full output"),
    ("Shift-Tab", "Switch between the permission modes auto, plan and ask"),
    ("Up, Ctrl-R", "Recall or search earlier prompts"),
    ("Ctrl-B", "Send the running command to the background"),
    ("Ctrl-G", "Edit the draft in $EDITOR"),
    ("Ctrl-V", "Attach the image on the clipboard"),
    ("Ctrl-D", "Exit"),
    ("@path", "Name a file, or attach an image"),
    ("!command", "Run it yourself, outside the sandbox. !! hides it from the model"),
)

Examples = tuple[tuple[str, str], ...]

# For each command: an explanation, and examples with what they do.
DETAILS: dict[str, tuple[str, Examples]] = {
    "help": ("", (("/help undo", "Explain one command"), ("/help keys", "List only the keys"))),
    "quit": ("Background jobs are stopped. `refold --continue` continues the session.", ()),
    "keys": (
        "The draft has Emacs keys, or vi keys after `/keys vi`. With those, Esc in a draft that "
        "has text enters normal mode, and the mark becomes ■. Esc again stops the turn.",
        (),
    ),
    "rewind": (
        "You see a diff first, and choose to restore the files, the conversation or both. The "
        "prompt returns to the draft. Nothing is lost: /redo takes a rewind back.",
        (("/rewind", "Choose a prompt. So does Esc Esc"), ("/rewind 3", "Go to before turn 3")),
    ),
    "undo": (
        "It also restores what shell commands changed. You see a diff first, and "
        "can include the agent's commits.",
        (),
    ),
    "redo": ("It restores the files and the conversation. You see a diff first.", ()),
    "revert": (
        "Later turns and your own edits stay. You see a diff first, and /undo takes it back.",
        (
            ("/revert", "Choose a turn, or review all changes hunk by hunk"),
            ("/revert 2", "Revert the second turn"),
            ("/revert --path src/app.py", "Revert all changes to one file"),
        ),
    ),
    "hunks": ("/revert takes one of them back.", (("/hunks --turn 2", "List one turn's hunks"),)),
    "show": ("", (("/show app.py --at turn:3", "Show the file as it was before turn 3"),)),
    "tree": ("A rewind starts a new branch and keeps the old one. This lists all of them.", ()),
    "checkpoints": ("Use it to keep the first part of a turn and drop the rest.", ()),
    "model": (
        "The conversation continues with the new model from the next request. /login adds a "
        "provider to the list.",
        (
            ("/model", "Choose from a list, with prices"),
            ("/model deepseek-v4-pro", "Switch to a model by its id"),
            ("/model ollama/qwen3", "Switch to any model of a provider"),
        ),
    ),
    "effort": (
        "More reasoning is slower and costs more. The level is saved as the default.",
        (("/effort", "Choose from a list"), ("/effort low", "Reason briefly")),
    ),
    "permissions": (
        "Without an argument, it also lists the rules that you have allowed, and revokes them.",
        (
            ("/permissions ask", "Ask before each command and patch"),
            ("/permissions network", "Let commands use the network"),
            ("/permissions allow-host HOST", "Let commands reach one host"),
            ("/permissions writable DIR", "Let commands write to another folder"),
        ),
    ),
    "budget": (
        "A turn stops at the limit, which also holds after a resume.",
        (
            ("/budget", "Show what is left"),
            ("/budget $2", "Allow two more US dollars"),
            ("/budget 50", "Allow 50 more replies from the model"),
            ("/budget off", "Remove the limits"),
        ),
    ),
    "init": ("The model reads the project, and writes down how to build and test it.", ()),
    "review": ("The model changes nothing.", (("/review error handling", "Give it a focus"),)),
    "plan": (
        "In plan mode, the model can read but not write. You approve its plan before any change.",
        (("/plan", "Enter or leave plan mode"), ("/plan add a --json flag", "Plan this task")),
    ),
    "team": ("Subagents work in copies of the project. One /undo takes all of it back.", ()),
    "jobs": (
        "Each job's output is shown as it arrives. Enter offers to print it or stop the job.",
        (),
    ),
    "background": ("The model goes on, and is told when the command ends. See /jobs.", ()),
    "until": (
        "The check runs in the sandbox whenever the model says that it is done.",
        (("/until make test", "Keep working until the tests pass"),),
    ),
    "search": ("", (("/search where retries are counted", "Search by meaning"),)),
    "graph": ("", (("/graph parse_rule", "Show where it is defined and called"),)),
    "transcript": (
        "Ctrl-O also opens it. A turn keeps running while you read.",
        (
            ("↑ ↓ PgUp PgDn g G", "Scroll"),
            ("Tab, Shift-Tab", "Select the next or the previous entry"),
            ("Enter, a", "Open or fold the selected entry, or all entries"),
            ("/ n N", "Search, also in folded text. Go to an older or a newer match"),
            ("[ ]", "Go to the previous or the next prompt"),
            ("y", "Copy the selected entry"),
        ),
    ),
    "copy": (
        "The text is copied as the model wrote it. Over SSH, your terminal must support OSC 52.",
        (
            ("/copy", "Copy the last answer"),
            ("/copy code", "Choose one of its code blocks"),
            ("/copy 2", "Copy its second code block"),
        ),
    ),
    "diff": (
        "Your own edits are left out. It takes the flags of `refold diff`.",
        (("/diff src", "Show one folder"), ("/diff --turn 2 --stat", "Count one turn's lines")),
    ),
    "status": ("It takes the flags of `refold status`.", ()),
    "audit": ("It takes the flags of `refold audit`.", (("/audit --since 1h", "The last hour"),)),
    "log": ("It takes the flags of `refold log`.", (("/log --tree", "Show every branch"),)),
    "context": ("It also lists the largest items, with the numbers that /exclude takes.", ()),
    "compact": (
        "refold also does this when the context is nearly full. /undo takes it back.",
        (("/compact the parser", "Say what the summary must keep"),),
    ),
    "exclude": ("/context and /log show event numbers.", (("/exclude 42", "Remove event 42"),)),
    "save": ("", (("/save Tests run with make", "Remember this in later sessions"),)),
    "memory": ("", (("/memory search tests", "Find facts"), ("/memory forget ID", "Remove one"))),
    "new": ("The model and the permissions stay the same. /resume returns to this session.", ()),
    "resume": ("The list has this folder's sessions, with forks under their parent.", ()),
    "fork": (
        "The copy works in the same folder, and no file changes.",
        (("/fork", "Copy all of it"), ("/fork turn:3", "Copy what came before turn 3")),
    ),
    "worktree": ("Your own files stay as they are until you run /merge.", ()),
    "merge": ("", (("/merge --dry-run", "List what would change, and change nothing"),)),
    "sessions": ("", (("/sessions login timeout", "Find the turns that have these words"),)),
    "name": ("/resume and `refold sessions` show the name in place of the first prompt.", ()),
    "export": (
        "Known secret formats are removed. Check the file before you share it.",
        (("/export", "Write an HTML page"), ("/export notes.md", "Write a Markdown transcript")),
    ),
    "login": ("The key is checked with one small request before it is saved.", ()),
    "logout": ("The key stays valid at the provider until you revoke it there.", ()),
    "mcp": (
        "",
        (
            ("/mcp logs NAME", "Show what a server has written"),
            ("/mcp restart NAME", "Restart a server"),
            ("/mcp login NAME", "Sign in to a server"),
            ("/mcp prompt NAME PROMPT", "Put a server's prompt into the draft"),
        ),
    ),
    "trust": ("Until you trust them, a project's settings cannot run or allow anything.", ()),
    "doctor": ("", (("/doctor --provider deepseek", "Also send one small request"),)),
}
