fn main() -> std::process::ExitCode {
    lowtide_cli::main(std::env::args_os()).into()
}
