//! Takes the Rust and Python examples of the release's docs out of git, and into `OUT_DIR`.
//!
//! A program keeps its path. The second example of `docs/store.md` becomes `docs/store-2.rs`.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

const RELEASE: &str = "6f5a0ca";

struct Example {
    name: String,
    source: String,
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_HISTORY").is_none() {
        return;
    }
    let paths = git(&["ls-tree", "-r", "--full-tree", "--name-only", RELEASE]);
    let is_page = |it: &&str| *it == "README.md" || it.starts_with("docs/") && it.ends_with(".md");
    let (mut docs, mut blocks) = (String::new(), Vec::new());
    for page in paths.lines().filter(is_page) {
        let text = read(page);
        blocks.extend(blocks_of(page, &text));
        docs += &text;
    }
    let named = paths.lines().filter(|path| is_named_by(&docs, path));
    let programs = Vec::from_iter(named.map(|path| Example {
        name: path.into(),
        source: read(path),
    }));

    let mut names = String::new();
    for example in blocks.iter().chain(&programs) {
        write(&example.name, &example.source);
        names += &format!("{}\n", example.name);
    }
    write("names", &names);
    write("programs.rs", &as_modules(&programs));
}

fn blocks_of(page: &str, text: &str) -> Vec<Example> {
    let (mut lines, mut blocks) = (text.lines(), Vec::new());
    while let Some(language) = lines.find_map(|line| line.trim().strip_prefix("```")) {
        let body = lines.by_ref().take_while(|line| line.trim() != "```");
        let body = Vec::from_iter(body).join("\n");
        let (extension, source) = match language {
            "rust" if body.contains("\nfn ") => ("rs", body),
            "rust" => ("rs", as_expression(&body)),
            "python" => ("py", body),
            "sh" | "text" | "toml" => continue,
            _ => panic!("{page} has a block of {language:?}; say here whether that is an example"),
        };
        let (stem, number) = (page.trim_end_matches(".md"), blocks.len() + 1);
        let name = format!("{stem}-{number}.{extension}");
        blocks.push(Example { name, source });
    }
    blocks
}

/// `include!` takes no statements. If the last is a `let`, its variable is the expression's value.
fn as_expression(statements: &str) -> String {
    let binding = statements
        .lines()
        .last()
        .and_then(|it| it.strip_prefix("let "));
    let value = binding.and_then(|it| it.split(' ').next());
    format!("{{\n{statements}\n{}\n}}", value.unwrap_or_default())
}

fn is_named_by(docs: &str, path: &str) -> bool {
    path.split_once("/examples/").is_some_and(|(_, file)| {
        let name = file.trim_end_matches(".rs");
        let mentions = [format!("--example {name}"), format!("examples/{name}")];
        mentions.iter().any(|mention| docs.contains(mention))
    })
}

/// The Rust programs, and a table of their `main`s. As modules of one binary they are linked once.
fn as_modules(programs: &[Example]) -> String {
    let (mut modules, mut table) = (String::new(), String::new());
    for Example { name, source } in programs {
        let Some(stem) = name.strip_suffix(".rs") else {
            continue;
        };
        let module = stem.replace(['/', '-'], "_");
        modules += &format!(
            "#[allow(warnings, clippy::all)]\nmod {module} {{\n{source}\n\
             pub fn call_main() -> std::process::ExitCode {{ std::process::Termination::report(main()) }}\n}}\n"
        );
        table += &format!("({name:?}, {module}::call_main), ");
    }
    format!("{modules}const PROGRAMS: &[Program] = &[{table}];\n")
}

fn read(path: &str) -> String {
    git(&["show", &format!("{RELEASE}:{path}")])
}

fn git(args: &[&str]) -> String {
    let output = Command::new("git").args(args).output().expect("git runs");
    assert!(
        output.status.success(),
        "the released examples come from commit {RELEASE}, which git cannot read. In a shallow \
         clone, run `git fetch --unshallow`.\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).expect("the release is UTF-8")
}

fn write(name: &str, contents: &str) {
    let path = Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join(name);
    fs::create_dir_all(path.parent().expect("it is in a folder")).expect("OUT_DIR is writable");
    fs::write(path, contents).expect("OUT_DIR is writable");
}
