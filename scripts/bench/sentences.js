// What the clips of `npm run bench:speech` say. They have no numbers, which have more than one spelling.

/** By each language's code, which is also the name of espeak-ng's voice. */
export const SENTENCES = {
  en: [
    "The library closes early on Friday, so please return your books before the afternoon. You can also leave them in the box beside the front door.",
    "We walked along the river until it started to rain. Then we found a small restaurant and waited there for the weather to change.",
    "My sister is learning to play the piano. She practices every morning before school, and the neighbors have not complained yet.",
    "Please turn off the lights when you leave the office. The last person should also close the windows and lock the door.",
    "The train to the airport was late again this morning. Many passengers were worried that they would miss their flights.",
    "To make the soup, cut the vegetables into small pieces and cook them slowly. Add some salt and pepper at the end.",
    "Scientists have discovered a new kind of fish in the deep ocean. It lives in complete darkness and makes its own light.",
    "I would like to change the date of my appointment. Could you tell me whether the doctor is available next week?",
  ],
  es: [
    "Mañana vamos a visitar a mis abuelos en el campo. Tienen una casa grande con un jardín lleno de flores y árboles.",
    "El mercado abre muy temprano los sábados. Allí puedes comprar fruta fresca, pan caliente y pescado del día.",
    "No encuentro las llaves del coche. Creo que las dejé sobre la mesa de la cocina cuando llegué a casa anoche.",
    "Los estudiantes tienen que terminar el trabajo antes del viernes. El profesor quiere leerlo durante el fin de semana.",
  ],
  de: [
    "Am Wochenende fahren wir mit den Kindern an den See. Wenn das Wetter gut ist, wollen wir dort schwimmen gehen.",
    "Der Zug nach Berlin hat heute leider Verspätung. Bitte warten Sie am Bahnsteig auf weitere Informationen.",
    "Meine Mutter arbeitet seit vielen Jahren in einem Krankenhaus. Sie kommt oft erst spät am Abend nach Hause.",
    "Ich habe gestern ein interessantes Buch gelesen. Es erzählt die Geschichte einer Familie in einem kleinen Dorf.",
  ],
  it: [
    "Questa sera andiamo a cena con alcuni amici. Abbiamo prenotato un tavolo in un ristorante vicino alla stazione.",
    "Il museo rimane chiuso durante tutto il mese di agosto. I visitatori possono comunque passeggiare nel giardino.",
    "Mio fratello ha comprato una bicicletta nuova. Adesso la usa ogni giorno per andare al lavoro in centro.",
    "Quando ero bambino passavo le vacanze al mare. Ricordo ancora il profumo del pane appena uscito dal forno.",
  ],
};
