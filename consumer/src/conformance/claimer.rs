use std::time::Duration;

use sendoff_outbox::conformance::{LONG, eventually};

use crate::{Claim, Claimer, Ticket};

const BRIEF: Duration = Duration::from_millis(20);

/// Checks a claimer that knows of no entry yet.
pub async fn claimer(claimer: &impl Claimer) {
    a_claim_has_one_holder_until_it_is_done(claimer).await;
    a_lapsed_lease_passes_on_and_is_counted(claimer).await;
    success_is_forgotten_in_time(claimer).await;
    one_of_many_concurrent_claims_wins(claimer).await;
    a_note_stays_until_it_is_removed_or_its_time_is_up(claimer).await;
}

fn tickets<const N: usize>(key: &str) -> [Ticket; N] {
    std::array::from_fn(|owner| Ticket {
        key: format!("group#{key}"),
        owner: format!("owner:{owner}"),
    })
}

async fn a_claim_has_one_holder_until_it_is_done(claimer: &impl Claimer) {
    let [first, second] = &tickets("held");
    let claim = async |ticket| claimer.claim(ticket, LONG, 0).await.unwrap();
    assert_eq!([claim(first).await, claim(first).await], [Claim::Acquired; 2]);
    assert_eq!(claim(second).await, Claim::Busy);
    assert_holds_nothing(claimer, second).await;

    assert!(claimer.release(first).await.unwrap());
    assert_eq!(claim(second).await, Claim::Acquired);
    assert!(claimer.renew(second, LONG).await.unwrap());
    assert!(claimer.commit(second, LONG).await.unwrap());
    assert_holds_nothing(claimer, second).await;
    assert_eq!([claim(first).await, claim(second).await], [Claim::Done; 2]);
}

async fn a_lapsed_lease_passes_on_and_is_counted(claimer: &impl Claimer) {
    let [first, second, third] = &tickets("lapsed");
    let once_free = async |ticket, tolerated| {
        let claim = async || Some(claimer.claim(ticket, BRIEF, tolerated).await.unwrap());
        eventually("the lease lapses", async || claim().await.filter(|claim| *claim != Claim::Busy))
            .await
    };
    assert_eq!(once_free(first, 0).await, Claim::Acquired);
    assert_eq!(once_free(second, 0).await, Claim::Abandoned(1));
    assert_eq!(once_free(second, 1).await, Claim::Acquired);
    assert_holds_nothing(claimer, first).await;
    assert_eq!(once_free(third, 1).await, Claim::Abandoned(2));

    assert!(
        claimer.renew(second, LONG).await.unwrap(),
        "a lapsed lease that nobody took can be renewed"
    );
    assert_eq!(claimer.claim(third, LONG, 9).await.unwrap(), Claim::Busy);
    assert!(claimer.release(second).await.unwrap());
    assert_eq!(once_free(third, 0).await, Claim::Acquired, "a release forgets abandoned leases");
}

async fn success_is_forgotten_in_time(claimer: &impl Claimer) {
    let [first, second] = &tickets("forgotten");
    assert!(claimer.commit(first, BRIEF).await.unwrap(), "a commit outlives the loss of its lease");
    let claim =
        async || (claimer.claim(second, LONG, 0).await.unwrap() == Claim::Acquired).then_some(());
    eventually("the success is forgotten", claim).await;
}

async fn one_of_many_concurrent_claims_wins(claimer: &impl Claimer) {
    let tickets: [_; 50] = tickets("contended");
    let claims = futures_util::future::try_join_all(
        tickets.iter().map(|ticket| claimer.claim(ticket, LONG, 0)),
    );
    assert_eq!(claims.await.unwrap().iter().filter(|claim| **claim == Claim::Acquired).count(), 1);
}

async fn a_note_stays_until_it_is_removed_or_its_time_is_up(claimer: &impl Claimer) {
    let (key, read) = ("group@a {kéy}'", async |key| claimer.note(key).await.unwrap());
    claimer.set_note(key, Some("first"), Some(LONG)).await.unwrap();
    claimer.set_note(key, Some("2"), None).await.unwrap();
    assert_eq!([read(key).await, read("group@other").await], [Some("2".to_owned()), None]);
    claimer.set_note(key, None, None).await.unwrap();
    assert_eq!(read(key).await, None);
    claimer.set_note(key, Some("brief"), Some(BRIEF)).await.unwrap();
    eventually("the note is gone", async || read(key).await.is_none().then_some(())).await;
}

async fn assert_holds_nothing(claimer: &impl Claimer, ticket: &Ticket) {
    assert!(!claimer.renew(ticket, LONG).await.unwrap());
    assert!(!claimer.commit(ticket, LONG).await.unwrap());
    assert!(!claimer.release(ticket).await.unwrap());
}
