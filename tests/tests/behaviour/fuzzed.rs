//! The fuzzer's property, on its samples and findings, and on seeded changes to them.

#[path = "../../../fuzz/property.rs"]
mod property;

#[test]
fn no_change_to_a_sample_breaks_a_decoder() {
    let folder =
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../fuzz/samples")).unwrap();
    let mut accepted = 0;
    for sample in folder.map(|file| std::fs::read(file.unwrap().path()).unwrap()) {
        let mut random = fastrand::Rng::with_seed(1);
        accepted += property::check(&sample);
        for _ in 0..500 {
            let (mut bytes, at) = (sample.clone(), random.usize(..sample.len()));
            match random.u8(..3) {
                0 => bytes[at] = random.u8(..),
                1 => bytes.insert(at, sample[random.usize(..sample.len())]),
                _ => drop(bytes.drain(at..sample.len().min(at + random.usize(..20)))),
            }
            accepted += property::check(&bytes);
        }
    }
    assert!(accepted > 1000, "{accepted}");
}
