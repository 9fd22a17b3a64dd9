//! Plays the same scripts to Linux and to us, and compares each step: what is sent, and what the
//! program sees. `USNET_TEST_SEEDS` asks for more scripts.

mod differences;
mod script;
mod subjects;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::time::{Duration, Instant};

use usnet_hw_tests::isolated;
use usnet_tcp::TcpState;

use self::differences::DIFFERENCES;
use self::script::{Script, Step};
use self::subjects::{Linux, Ours, Outcome, Subject};
use self::wire::{Answer, Translator};

const STEPS: usize = 40;
/// Linux's clock runs, so on a busy machine one of its timers may fire during a script. A true
/// difference shows every time that the script is played quickly.
const QUICK: Duration = Duration::from_millis(50);
const REPLAYS: usize = 5;

/// How a stack reacted to a step.
#[derive(Clone, Debug, PartialEq)]
struct Reaction {
    outcome: Outcome,
    answer: Answer,
}

/// A step on which the two disagree.
struct Turn<'a> {
    script: &'a Script,
    step: &'a Step,
    /// Ours before the step, or nothing if there was no connection.
    state: Option<TcpState>,
    linux: &'a Reaction,
    ours: &'a Reaction,
}

#[derive(Default)]
struct Tally {
    steps: usize,
    /// The states in which a segment was compared.
    states: BTreeSet<String>,
    differences: BTreeMap<&'static str, usize>,
}

struct Player<S> {
    subject: S,
    translator: Translator,
    port: u16,
}

impl<S: Subject> Player<S> {
    fn new(subject: S) -> Self {
        Self {
            subject,
            translator: Translator::default(),
            port: 0,
        }
    }

    fn open(&mut self, script: &Script) -> Answer {
        self.port = self.port.wrapping_add(1).max(1024);
        self.translator = Translator::default();
        self.subject.open(self.port, script.is_client);
        self.translator.answer(&self.subject.sent())
    }

    fn play(&mut self, script: &Script, step: &Step) -> Reaction {
        let outcome = match step {
            Step::Call(call) => self.subject.call(call).map_err(|error| error.kind()),
            Step::Segment(segment) => {
                (self.subject).deliver(&self.translator.packet(self.port, script.offer, segment));
                Ok(Vec::new())
            }
        };
        let answer = self.translator.answer(&self.subject.sent());
        Reaction { outcome, answer }
    }
}

/// Returns the story so far if the stacks differ in a way that is not listed.
fn compare(
    seed: u64,
    linux: &mut Player<Linux>,
    ours: &mut Player<Ours>,
    tally: &mut Tally,
) -> Result<(), String> {
    let mut script = Script::new(seed);
    let mut story = format!(
        "seed {seed}, client: {}, {:?}\n",
        script.is_client, script.offer
    );
    if linux.open(&script) != ours.open(&script) {
        return Err(story + "the SYNs differ");
    }
    for _ in 0..STEPS {
        let (step, state) = (script.next_step(), ours.subject.state());
        let (expected, found) = (linux.play(&script, &step), ours.play(&script, &step));
        writeln!(story, "{state:?}: {step:?}\n    Linux: {expected:?}").unwrap();
        tally.steps += 1;
        if let (Step::Segment(_), Some(state)) = (&step, state) {
            tally.states.insert(state.to_string());
        }
        let turn = Turn {
            script: &script,
            step: &step,
            state,
            linux: &expected,
            ours: &found,
        };
        match DIFFERENCES
            .iter()
            .find(|difference| (difference.explains)(&turn))
        {
            Some(difference) if expected != found || !difference.is_passing => {
                *tally.differences.entry(difference.name).or_default() += 1;
                if !difference.is_passing {
                    break;
                }
            }
            None if expected != found => return Err(format!("{story}    ours:  {found:?}")),
            _ => {}
        }
        // The listener has begun another connection, of which the script knows nothing.
        if expected.answer.syn.is_some()
            && matches!(state, Some(TcpState::Closed | TcpState::TimeWait))
        {
            break;
        }
        script.observe(
            &step,
            &expected.outcome,
            &expected.answer,
            linux.translator.sent,
        );
    }
    Ok(())
}

#[test]
fn we_answer_a_scripted_peer_as_linux_does() {
    isolated(|| {
        let seeds = std::env::var("USNET_TEST_SEEDS").map_or(2000, |count| count.parse().unwrap());
        let (mut linux, mut ours) = (Player::new(Linux::new()), Player::new(Ours::new()));
        let (mut tally, mut failures) = (Tally::default(), Vec::new());
        for seed in 0..seeds {
            let mut stories = Vec::new();
            while stories.len() < REPLAYS {
                let start = Instant::now();
                match compare(seed, &mut linux, &mut ours, &mut tally) {
                    Ok(()) => break,
                    Err(story) => stories.extend((start.elapsed() < QUICK).then_some(story)),
                }
            }
            failures.extend(stories.into_iter().nth(REPLAYS - 1));
        }
        println!(
            "{} steps, with these differences: {:#?}",
            tally.steps, tally.differences
        );
        let shortest = failures.iter().min_by_key(|story| story.len());
        assert!(
            shortest.is_none(),
            "{} scripts differ:\n{}",
            failures.len(),
            shortest.unwrap()
        );
        assert_eq!(tally.states.len(), 10, "only {:?}", tally.states);
    });
}

#[test]
fn the_manual_lists_each_difference() {
    let manual = include_str!("../../../../docs/tcp.md");
    for difference in DIFFERENCES {
        assert!(
            manual.contains(&format!("| {} |", difference.name)),
            "{}",
            difference.name
        );
    }
}
