//! The scripts that complete the command in a shell.

use std::process::Command;

use crate::shell::Shell;

#[test]
fn bash_completes_commands_and_their_flags() {
    let script = Shell::new().ok("completions bash");
    let complete = |words: &str| {
        let ask = r#"COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _tidelog tidelog "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
        let shell = Shell::new();
        std::fs::write(shell.path("ask"), format!("{script}\nCOMP_WORDS=({words})\n{ask}"))
            .unwrap();
        let output = Command::new("bash").arg(shell.path("ask")).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    assert_eq!(complete("tidelog ver"), "verify\n");
    assert_eq!(complete("tidelog cat --foll"), "--follow\n");
}
