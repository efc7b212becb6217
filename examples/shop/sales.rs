//! A read model: the count and value of orders for each kind of card.

use sendoff::{
    Message,
    postgres::Sqlx,
    projection::{Projection, Reducer},
};
use serde::{Deserialize, Serialize};

use crate::orders::OrderPlaced;

#[derive(Default, Serialize, Deserialize)]
struct Sales {
    orders: i64,
    cents: i64,
}

fn add(sales: Sales, msg: Message<OrderPlaced>) -> Sales {
    Sales { orders: sales.orders + 1, cents: sales.cents + msg.event.cents }
}

pub(crate) fn by_card() -> Projection<Sqlx> {
    let reducer = Reducer::new("sales").on(|order: &OrderPlaced| order.card.clone(), add);
    Projection::new("sales-by-card").reducer(reducer)
}
