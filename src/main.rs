fn main() -> std::process::ExitCode {
    ddpl::cli::main()
}
