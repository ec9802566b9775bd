//! The `lowtide` executable. The command itself is in the library.

fn main() -> std::process::ExitCode {
    lowtide_cli::own_process();
    lowtide_cli::main(std::env::args_os()).into()
}
