fn main() -> std::process::ExitCode {
    lowtide_cli::own_process();
    lowtide_cli::main(std::env::args_os()).into()
}
